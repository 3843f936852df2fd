"""The tensor files of other programs: a module for each format, and what they share."""
