"""The batch application: translating files and directories."""
