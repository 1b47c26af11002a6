"""Model bundles: one ZIP file of networks, thresholds and self-test vectors. Data only, and never unpacked."""
