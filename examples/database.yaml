# Every hour, reads a PostgreSQL table and upserts a label for each row. Only new and changed rows make requests.
# Locally: apwa run -f examples/database.yaml --secret support-db/DATABASE_URL=DATABASE_URL
apiVersion: apwa.dev/v1alpha1
kind: Model
metadata: {name: small}
spec:
  baseURL: http://127.0.0.1:8000/v1 # in a cluster: a Service or a public URL
  model: my-model
  apiKeySecretRef: {name: llm, key: apiKey, optional: true}
  parameters: {temperature: 0, max_tokens: 256}
  pricing: {input: 0.15, output: 0.60} # per million tokens
---
apiVersion: apwa.dev/v1alpha1
kind: DataTable
metadata: {name: tickets}
spec:
  source:
    postgres:
      secretName: support-db
      query: SELECT id, text FROM tickets ORDER BY id
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: {name: label-ticket}
spec:
  model: small
  system: Classify the support ticket.
  prompt: "{{ text }}"
  output:
    schema: {type: object, required: [label], properties: {label: {enum: [billing, bug, other]}}}
---
apiVersion: apwa.dev/v1alpha1
kind: AgentJob
metadata: {name: label-tickets}
spec:
  schedule: "0 * * * *"
  steps:
    - {name: labels, template: label-ticket, forEach: tickets}
  outputs:
    - name: ticket-labels
      columns: [id, label]
      contract: {rowsMatch: tickets}
      export:
        postgres: {secretName: support-db, table: ticket_labels, mode: Upsert, keyColumns: [id]}
  budget: {cost: 1}
