site_name: Ranktide
site_dir: build/site
use_directory_urls: false  # so that the built pages open from a folder, with no server
hooks: [docs/hooks.py]
exclude_docs: "*.py*"

theme:
  name: material
  font: false  # or each page would fetch fonts from the network
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Installing, and words: index.md
  - Running a study:
      - first-study.md
      - cluster.md
      - existing-solver.md
      - c-and-fortran.md
      - training.md
      - datasets.md
      - surrogates.md
      - randomness.md
      - workflow-state.md
      - resume.md
      - changed-inputs.md
      - failures.md
  - Without a run:
      - collectives.md
      - checkpoints.md
  - Finding out what is wrong:
      - troubleshooting.md
      - status.md
      - report.md
      - doctor.md
  - Reference:
      - reference.md
      - streams.md
      - command-line.md
      - benchmarks.md
  - Formats and limits:
      - limits.md
      - run-folder.md
      - orchestrator/FORMAT.md
      - streams/PROTOCOL.md
      - streams/datasets/FORMAT.md
      - checkpoints/FORMAT.md
  - Working on Ranktide:
      - architecture.md
      - contributing.md
