# A row for each assay result in XML tables from chemistry papers.
# The file is chemtables_dev.json of Schema-to-JSON (Bai et al. 2024). Needs a Model named "small". Locally:
#   apwa run -f model.yaml -f chemistry-tables.yaml --table chemistry-tables=chemtables_dev.json --out results
# In a cluster, the claim must opt in: kubectl label pvc documents apwa.dev/allow-tables=true
apiVersion: apwa.dev/v1alpha1
kind: DataTable
metadata: { name: chemistry-tables }
spec:
  source: { volume: { claimName: documents, path: chemtables_dev.json } }
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: { name: extract-assays }
spec:
  model: small
  prompt: |
    List every measured activity in this table. Copy each value as it is printed.

    {{ table_processed }}
  output:
    schema:
      type: object
      required: [records]
      properties:
        records:
          type: array
          items:
            type: object
            required: [value, unit, measure, treatment, target]
            properties:
              value: { type: string }
              unit: { type: string }
              measure: { type: string }
              treatment: { type: string }
              target: { type: string }
---
apiVersion: apwa.dev/v1alpha1
kind: AgentJob
metadata: { name: extract-assays }
spec:
  steps:
    - { name: extract, template: extract-assays, forEach: chemistry-tables, explode: records }
  outputs:
    - { name: assays, columns: [id, value, unit, measure, treatment, target] }
  budget: { tokens: 2000000 }
