# The digest of the reference in each release.
- "12598f6e84e12333aa1ae8ff35499fee88d037d991755a5a51b64e47883ae6e9"
