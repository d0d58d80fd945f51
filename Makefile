# Needs only Python 3.11 or newer. Everything else goes into .venv, at the versions of constraints.txt.
PYTHON ?= python3
SYSTEM ?= system.yml
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test install lint digest

run: .venv/.runtime
	$(BIN)/harness run "$(SYSTEM)" $(ARGS)

test: .venv/.test
	$(BIN)/python -m pytest $(ARGS)

install: .venv/.runtime

lint: .venv/.tox
	$(BIN)/tox run -e lint,types

.venv/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	@touch $@

.venv/.runtime: .venv/.created pyproject.toml constraints.txt
	$(INSTALL) --editable .
	@touch $@

.venv/.test: .venv/.runtime
	$(INSTALL) --editable '.[test]'
	@touch $@

.venv/.tox: .venv/.created constraints.txt
	$(INSTALL) tox
	@touch $@

# Until the first release there is one entry. From then on, entries are only added.
digest: .venv/.runtime
	@digest=$$($(BIN)/python -m fractalbench.reference.provenance) && \
	printf '# The digest of the reference in each release.\n- "%s"\n' "$$digest" > rules/releases.yaml
