# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "ca1af1998d20c63c31d94fc3771d692fefa0bcfa8eca07c1f80c35c9b8534d26"
