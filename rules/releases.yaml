# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "52b34c6f2d8de8d8bc5fdee04d6bcb9762fbb0e0b72f8e70e3a430c76793c28e"
