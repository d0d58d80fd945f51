# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "d4e6a88a17ec5ecdc5e480dc179be97114cccc1ae8a13daecb41a8181f799174"
