"""Unedited scripts of MXNet and GluonCV, plain and under `autofit run`. docs/scoreboard.md has the method."""
