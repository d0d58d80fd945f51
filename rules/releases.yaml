# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "4a70b93bc6aad6daac483e2201b56dd526e2b2d63a1d153a1c8f049907aca7fc"  # 1.1.0
