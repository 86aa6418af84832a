# Classification with examples and a fallback Model. Locally: apwa run -f examples/fallback.yaml --out results
apiVersion: apwa.dev/v1alpha1
kind: Model
metadata: {name: small}
spec:
  baseURL: http://127.0.0.1:8000/v1 # in a cluster: a Service or a public URL
  model: my-model
---
apiVersion: apwa.dev/v1alpha1
kind: Model
metadata: {name: large}
spec:
  baseURL: http://127.0.0.1:8001/v1
  model: my-other-model
---
apiVersion: apwa.dev/v1alpha1
kind: DataTable
metadata: {name: messages}
spec:
  source:
    inline:
      - {id: "001", text: "Where is the card that I ordered?"}
      - {id: "002", text: "I was charged twice for one order."}
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: {name: message-intent}
spec:
  model: small
  fallbackModels: [large]
  parameters: {temperature: 0, max_tokens: 64}
  system: Classify the customer's message.
  examples:
    - {input: {text: My card has not come yet.}, output: {intent: card_arrival}}
    - {input: {text: Please send my money back.}, output: {intent: refund}}
  prompt: "{{ text }}"
  output:
    schema: {type: object, required: [intent], properties: {intent: {enum: [card_arrival, refund, other]}}}
---
apiVersion: apwa.dev/v1alpha1
kind: AgentJob
metadata: {name: classify-messages}
spec:
  steps:
    - {name: classify, template: message-intent, forEach: messages}
  outputs:
    - {name: message-intents, columns: [id, intent, classify_model], contract: {rowsMatch: messages}}
