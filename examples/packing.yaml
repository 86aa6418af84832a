# Classifies tickets with 25 rows in each request, so that the system prompt and the examples are sent once for all 25.
# Locally: apwa run -f examples/packing.yaml --table tickets=tickets.csv --out results
# The table needs a column "text". Add --dry-run to see what packing saves.
apiVersion: apwa.dev/v1alpha1
kind: Model
metadata: {name: small}
spec:
  baseURL: http://127.0.0.1:8000/v1 # in a cluster: a Service or a public URL
  model: my-model
  apiKeySecretRef: {name: llm, key: apiKey, optional: true}
  parameters: {max_tokens: 4096} # the limit of a whole request
  pricing: {input: 2, cachedInput: 0.2, output: 10} # per million tokens
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: {name: ticket-team}
spec:
  model: small
  parameters: {max_tokens: 32} # the limit of one row
  system: |
    Route a customer's message to the team that can resolve it.
    - billing: charges, invoices, refunds and payment methods. A disputed charge belongs here, even if the order is late.
    - shipping: orders that are late, lost, damaged or sent to the wrong address, and returns that are on their way.
    - account: signing in, passwords, personal data and closing an account.
    - other: anything else, including praise and questions about products.
  examples:
    - {input: {text: I was charged twice for an order that never came.}, output: {team: billing}}
    - {input: {text: The box arrived open and empty.}, output: {team: shipping}}
  prompt: '{{ text }}'
  output:
    schema: {type: object, required: [team], properties: {team: {enum: [billing, shipping, account, other]}}}
---
apiVersion: apwa.dev/v1alpha1
kind: AgentJob
metadata: {name: route-tickets}
spec:
  steps:
    - {name: teams, template: ticket-team, forEach: tickets, rowsPerRequest: 25}
  outputs: [{name: ticket-teams, contract: {rowsMatch: tickets}}]
