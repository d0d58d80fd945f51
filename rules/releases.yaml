# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "52e8e8c5071206662a4502765259c2ed52107eebdfb1e19ec3448a61a948a9ca"
