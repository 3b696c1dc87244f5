"""Which operators may run on part of the rows, and the stages that follow from that. No MXNet in here."""
