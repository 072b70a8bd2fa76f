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
      - {section: Data, contents: "1_data/*"}
      - {section: Scoring, contents: "2_scoring/*"}
      - {section: Models, contents: "3_models/*"}
      - {section: Trust, contents: "4_trust/*"}
      - {section: Methods, contents: "5_methods/*"}
      - {section: Learning, contents: "6_learning/*"}
      - {section: Federation, contents: "7_federated/*"}
      - {section: Applications, contents: "8_apps/*"}
      - {section: Reference, contents: "reference/*"}
metadata-files: [nbdev.yml]
