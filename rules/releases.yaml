# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "1f8ece9d2d467dd1c502d03449501e5e55aebec5cfdb778cff106822adc59ff1"
