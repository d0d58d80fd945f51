# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "8b6d12e0f3bc65793201fe908b02e4d0621afea0daa39f2f10937cadd7c56e5d"
