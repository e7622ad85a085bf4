"""The tables of the CDPM and DML papers."""
