# The digest of the reference in each release.
- "37910ffb45fec400518a40d1c8d72239fc792644d5678a6ef5ef3b99185bab09"
