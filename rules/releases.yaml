# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "e9fa8828b52553f53a19d5cd13a65c15cddd76affc33e8bfcec19e2dcae704fa"
