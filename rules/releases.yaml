# The digest of the reference in each release.
- "ef6af365e3690e6ffa05fbee324a95899bac61dd4a54944b469049e68a6cad8d"
