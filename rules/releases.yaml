# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "f4c9a41d42b6624fdcab54b7dafeafaa88155efdbecdca78a78b9df218a92dc5"
