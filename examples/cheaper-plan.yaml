# Classifies tickets at the lowest price that agrees with the Model "large" on 95% of them.
# Locally: apwa run -f examples/cheaper-plan.yaml --table tickets=tickets.csv --out results
# The table needs a column "text", and about a thousand rows or more to repay the test.
apiVersion: apwa.dev/v1alpha1
kind: Model
metadata: {name: large}
spec:
  baseURL: http://127.0.0.1:8000/v1 # in a cluster: a Service or a public URL
  model: my-large-model
  apiKeySecretRef: {name: llm, key: apiKey, optional: true}
  pricing: {input: 2, cachedInput: 0.2, output: 10} # per million tokens
---
apiVersion: apwa.dev/v1alpha1
kind: Model
metadata: {name: small}
spec:
  baseURL: http://127.0.0.1:8000/v1
  model: my-small-model
  apiKeySecretRef: {name: llm, key: apiKey, optional: true}
  pricing: {input: 0.1, cachedInput: 0.01, output: 0.5}
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: {name: intent}
spec:
  model: large # the reference
  parameters: {temperature: 0, max_tokens: 64}
  system: Classify the customer's message.
  examples:
    - {input: {text: My card has not come yet.}, output: {intent: card_arrival}}
    - {input: {text: I want my money back.}, output: {intent: refund}}
  prompt: "{{ text }}"
  output:
    schema: {type: object, required: [intent], properties: {intent: {enum: [card_arrival, refund, other]}}}
---
apiVersion: apwa.dev/v1alpha1
kind: AgentJob
metadata: {name: classify-tickets}
spec:
  steps:
    - name: intents
      template: intent
      forEach: tickets
      optimize: {minAgreement: 0.95, models: [small]}
  outputs:
    - {name: ticket-intents, contract: {rowsMatch: tickets}}
  budget: {cost: 50}
