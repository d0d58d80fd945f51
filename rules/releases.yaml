# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "612ad97cad944d0ec663e9fc8449ba8df2d4ba60a6969840d03b10d3d9576cc5"
