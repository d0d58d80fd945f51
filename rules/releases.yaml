# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "9340ba6be0abe04cbe9e188e637e71d0b29091573a06c4944ec49fe1bee8aa7b"
