# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "cf4520ba2827c40e679c97e0d9e421299cda25042d6b005d1f7083ffc7f955aa"  # 1.0.0
- "ef70ee26ecb772d9f1c649a0ed5ad4319522fe2e9d3bb413212124a1c30b3c6a"
