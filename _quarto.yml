project:
  type: website
format:
  html:
    theme: cosmo
    toc: true
    css: styles.css
    grid: {body-width: 900px}
    html-math-method: mathml  # formulas work offline
filters: [colab.lua]
website:
  page-footer: "Research software, not a medical device."
  navbar:
    search: true
  sidebar:
    collapse-level: 2
    contents:
      - {text: Home, href: index.ipynb}
      - primer.ipynb
      - architecture.ipynb
      - section: The ideas
        contents:
          - 3_scoring/01_continual_learning_metrics.ipynb
          - 6_methods/05_os_prompt.ipynb
          - 4_models/06_unified_prompt_pool.ipynb
          - 4_models/07_few_prompt_expansion_loss.ipynb
          - 6_methods/06_uniprompt_cl.ipynb
          - 8_federated/03_task_correlation_aggregation.ipynb
          - 5_trust/02_multimodal_ensemble.ipynb
          - 5_trust/01_eue_and_sgld.ipynb
          - 5_trust/08_causal_explanations.ipynb
          - 8_federated/methods/11_powderless.ipynb
          - 6_methods/03_ridge.ipynb
          - 5_trust/03_referral.ipynb
      - {section: Guides, contents: "guides/*"}
      - {section: Results, contents: "results/*.ipynb"}
      - {section: Reference, contents: "reference/*"}
      - glossary.ipynb
      - {section: Experiments, contents: "experiments/*"}
      - section: All the code
        contents:
          - {section: Methods, contents: "6_methods/**/*.ipynb"}
          - {section: Models, contents: "4_models/**/*.ipynb"}
          - {section: Trust, contents: "5_trust/**/*.ipynb"}
          - {section: Federation, contents: "8_federated/**/*.ipynb"}
          - {section: Learning, contents: "7_learning/**/*.ipynb"}
          - {section: Scoring, contents: "3_scoring/**/*.ipynb"}
          - {section: Data, contents: "2_data/**/*.ipynb"}
          - {section: Applications, contents: "9_apps/**/*.ipynb"}
          - {section: Reading files, contents: "1_reading/**/*.ipynb"}
          - {section: Base, contents: "0_base/**/*.ipynb"}
metadata-files: [nbdev.yml]
