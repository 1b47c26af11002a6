"""The operator's page and the JSON API."""
