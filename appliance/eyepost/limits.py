"""Input size limits. Each is well above real use, and is checked before memory is allocated."""

MIB = 1 << 20

MAX_FILE_BYTES = 256 * MIB  # a photo, in any format
MAX_PIXELS = 100_000_000
MAX_PAGE_COUNT = 16  # pages of one image file, previews included
MIN_FIELD_DIAMETER = 300  # pixels across the retina; a thumbnail hides small lesions and would read as healthy
MAX_ZIP_BYTES = 1024 * MIB
MAX_ZIP_MEMBERS = 5_000
MAX_ZIP_EXPANDED_BYTES = 4096 * MIB
MAX_REQUEST_BYTES = 1024 * MIB  # an upload; other requests are limited to MAX_FORM_BYTES
MAX_FORM_BYTES = 64 * 1024
MAX_REQUESTS_PER_SECOND = 100  # from one address on a network, averaged over five seconds
MAX_BUNDLE_BYTES = 2048 * MIB  # expanded
MAX_BUNDLE_MEMBERS = 100
MAX_MANIFEST_BYTES = 4 * MIB
MAX_CONFIG_BYTES = 1 * MIB
MAX_TABLE_BYTES = 256 * MIB
MAX_TABLE_ROWS = 1_000_000
MAX_PATIENT_ID_LENGTH = 64
