project:
  type: website
format:
  html:
    theme: cosmo
    toc: true
    css: styles.css
    html-math-method: mathml  # formulas work offline
filters: [colab.lua]
website:
  page-footer: "Research software, not a medical device."
  navbar:
    search: true
  sidebar:
    collapse-level: 1
    contents:
      - index.ipynb
      - {section: Guides, contents: "guides/*"}
      - {section: Results, contents: "results/*.ipynb"}
      - {section: Experiments, contents: "experiments/*"}
      - {section: Base, contents: "0_base/**"}
      - {section: Reading, contents: "1_reading/**"}
      - {section: Data, contents: "2_data/**"}
      - {section: Scoring, contents: "3_scoring/**"}
      - {section: Models, contents: "4_models/**"}
      - {section: Trust, contents: "5_trust/**"}
      - {section: Methods, contents: "6_methods/**"}
      - {section: Learning, contents: "7_learning/**"}
      - {section: Federation, contents: "8_federated/**"}
      - {section: Applications, contents: "9_apps/**"}
      - {section: Reference, contents: "reference/*"}
metadata-files: [nbdev.yml]
