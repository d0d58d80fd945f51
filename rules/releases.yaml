# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "74dc80b97f514e4216612993189cbf1aff11cf30baf42f2452a6a5a7c2518b11"
