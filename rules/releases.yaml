# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "c0c7fe99e9f983b2b6f4cd1f69748b6d87c5f42fed5ca354af3223483444c53a"
