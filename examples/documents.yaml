# The total on each page of a directory of PDFs, Word files and scans. Needs a Model named "small" that accepts images. Locally:
#   apwa run -f model.yaml -f documents.yaml --table invoices=invoices/ --out results
# In a cluster, the claim must opt in: kubectl label pvc inbox apwa.dev/allow-tables=true
apiVersion: apwa.dev/v1alpha1
kind: DataTable
metadata: { name: invoices }
spec:
  source: { volume: { claimName: inbox, path: invoices/ } }
  format: { split: page, images: true, unreadableFiles: Skip }
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: { name: invoice-page }
spec:
  model: small
  prompt: |
    Give the total amount on this invoice page, or null if it shows none. This is the page's text:

    {{ text }}
  attachments: [image]
  output:
    schema:
      type: object
      required: [total]
      properties:
        total: { type: [number, 'null'] }
---
apiVersion: apwa.dev/v1alpha1
kind: AgentJob
metadata: { name: read-invoices }
spec:
  steps:
    - { name: pages, template: invoice-page, forEach: invoices }
  outputs:
    - { name: invoice-totals, from: pages, columns: [file, index, total] }
