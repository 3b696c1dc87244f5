"""A step as plain data: operators, the values between them, and the memory that they take. No MXNet in here."""
