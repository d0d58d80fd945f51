# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "9a950f1c979563353ba76bd32140a1b131dc06e36d99cd46e8fef75d724c9140"  # 1.0.0
