# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "64afa0bbf6d361781877dbff261850cd20013845be184c8fde4b7c522f8c2731"
