# A row for each attribute of the thing that a web page describes.
# The file is swde_dev.json of Schema-to-JSON (Bai et al. 2024). Needs a Model named "small". Locally:
#   apwa run -f model.yaml -f web-pages.yaml --table web-pages=swde_dev.json --out results
# In a cluster, the claim must opt in: kubectl label pvc documents apwa.dev/allow-tables=true
apiVersion: apwa.dev/v1alpha1
kind: DataTable
metadata: { name: web-pages }
spec:
  source: { volume: { claimName: documents, path: swde_dev.json } }
  # The pages lie three objects deep. The keys of each level become a column.
  format: { keyColumns: [vertical, site, page] }
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: { name: extract-attributes }
spec:
  model: small
  prompt: |
    This page is from the category "{{ vertical }}". List the main attributes of what it describes.

    {{ html_cleaned }}
  output:
    schema:
      type: object
      required: [records]
      properties:
        records:
          type: array
          items:
            type: object
            required: [attribute, value]
            properties:
              attribute: { type: string }
              value: { type: string }
---
apiVersion: apwa.dev/v1alpha1
kind: AgentJob
metadata: { name: extract-attributes }
spec:
  steps:
    - { name: extract, template: extract-attributes, forEach: web-pages, explode: records }
  outputs:
    - { name: page-attributes, columns: [vertical, site, page, attribute, value] }
  budget: { tokens: 2000000 }
