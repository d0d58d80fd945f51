# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "82febbb1a5663046b48e63a86bdbd7e1076ea32c4f6d64f979b247b7f68d11a7"
