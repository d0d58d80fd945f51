# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "3a9055b911350407f1b17ba364c1e25235d3306bd18b17655b0f8d9ff0aa1def"  # 1.0.0
