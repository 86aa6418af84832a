# A row for each result in LaTeX tables from machine learning papers.
# The file is mltables_dev.json of Schema-to-JSON (Bai et al. 2024). Needs a Model named "small". Locally:
#   apwa run -f model.yaml -f ml-tables.yaml --table ml-tables=mltables_dev.json --out results
# In a cluster, the claim must opt in: kubectl label pvc documents apwa.dev/allow-tables=true
apiVersion: apwa.dev/v1alpha1
kind: DataTable
metadata: { name: ml-tables }
spec:
  source: { volume: { claimName: documents, path: mltables_dev.json } }
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: { name: extract-results }
spec:
  model: small
  prompt: |
    List every experimental result in this table. Copy each value as it is printed.

    {{ table_code }}

    The paper says: {{ text_chunk_selected }}
  output:
    schema:
      type: object
      required: [records]
      properties:
        records:
          type: array
          items:
            type: object
            required: [value, metric, model, dataset]
            properties:
              value: { type: string }
              metric: { type: string }
              model: { type: string }
              dataset: { type: string }
---
apiVersion: apwa.dev/v1alpha1
kind: AgentJob
metadata: { name: extract-results }
spec:
  steps:
    - { name: extract, template: extract-results, forEach: ml-tables, explode: records }
  outputs:
    - { name: ml-results, columns: [id, value, metric, model, dataset] }
  budget: { tokens: 2000000 }
