"""The appliance's only state: an SQLite database and the original photos, in one data directory."""
