# Joins two product lists that share no key, and merges the offers that describe the same product.
# Needs a Model named "small". Locally:
#   apwa run -f model.yaml -f match.yaml --out results
apiVersion: apwa.dev/v1alpha1
kind: DataTable
metadata: { name: catalog }
spec:
  source:
    inline:
      - { id: 1, name: Kestrel KT-200 Electric Kettle 1.7 L }
      - { id: 2, name: Kestrel TS-40 Four-Slice Toaster }
      - { id: 3, name: Lumo Desk Lamp LD5 }
---
apiVersion: apwa.dev/v1alpha1
kind: DataTable
metadata: { name: offers }
spec:
  source:
    inline:
      - { id: a, name: kestrel kt200 kettle }
      - { id: b, name: 'KESTREL kettle KT 200, steel' }
      - { id: c, name: Toaster 4 slices Kestrel TS40 }
      - { id: d, name: LD5 lamp by Lumo }
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: { name: same-product }
spec:
  model: small
  # Equal prompts then share one response. Remove it for a model that rejects a temperature.
  parameters: { temperature: 0 }
  system: Decide whether two listings are for the same product. Different model numbers mean different products.
  prompt: |
    A: {{ left_name }}
    B: {{ right_name }}
  output: { schema: { type: object, required: [same], properties: { same: { type: boolean } } } }
---
apiVersion: apwa.dev/v1alpha1
kind: AgentJob
metadata: { name: match-products }
spec:
  steps:
    - { name: candidates, match: { left: catalog, right: offers, columns: [name], topK: 3 } }
    - { name: judged, template: same-product, forEach: candidates, rowsPerRequest: 20 }
    - { name: products, sql: 'SELECT left_id, right_id FROM judged WHERE same' }

    - { name: similar, match: { left: offers, columns: [name], topK: 2 } }
    - { name: compared, template: same-product, forEach: similar, rowsPerRequest: 20 }
    - { name: duplicates, sql: 'SELECT * FROM compared WHERE same' }
    - { name: entities, cluster: { from: offers, pairs: duplicates, key: id } }
  outputs:
    - { name: matched-products, from: products }
    - { name: clustered-offers, from: entities, contract: { rowsMatch: offers } }
