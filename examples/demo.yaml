# Turns free-text order messages into columns. `make demo` runs it with your endpoint or a small local model instead of
# the Model below. By hand: apwa run -f examples/demo.yaml --out results
apiVersion: apwa.dev/v1alpha1
kind: Model
metadata: {name: demo}
spec:
  baseURL: http://127.0.0.1:8000/v1
  model: my-model
  apiKeySecretRef: {name: llm, key: apiKey, optional: true}
  parameters: {temperature: 0, max_tokens: 100}
  limits: {concurrency: 4}
---
apiVersion: apwa.dev/v1alpha1
kind: DataTable
metadata: {name: messages}
spec:
  source:
    inline:
      - {id: "001", text: "Please send 3 kettles to our office in Lisbon."}
      - {id: "002", text: "Our Nairobi branch has run out of chairs. We need 40."}
      - {id: "003", text: "Could you ship 12 lamps to Oslo before the weekend?"}
      - {id: "004", text: "Hello from Osaka! I would like to order 6 umbrellas."}
      - {id: "005", text: "The school in Lima wants 250 notebooks for next term."}
      - {id: "006", text: "Deliver 8 ladders to the building site in Glasgow, please."}
      - {id: "007", text: "We are opening a cafe in Vienna and need 15 tables."}
      - {id: "008", text: "Urgent: 90 blankets for the shelter in Toronto."}
      - {id: "009", text: "I'd like 2 bicycles. My address is in Amsterdam."}
      - {id: "010", text: "Can the Mumbai warehouse get 500 boxes by Friday?"}
      - {id: "011", text: "Put us down for 24 helmets, going to Denver."}
      - {id: "012", text: "Our hotel in Athens is short of towels, so please send 120."}
      - {id: "013", text: "Ship 5 printers to Seoul and bill us as usual."}
      - {id: "014", text: "The choir in Dublin has asked for 30 candles."}
      - {id: "015", text: "Good morning. 18 pillows to Cairo, thank you."}
      - {id: "016", text: "We'd love 7 guitars for the music club here in Havana."}
      - {id: "017", text: "Next order for Warsaw: 60 plates."}
      - {id: "018", text: "Is it possible to have 4 tents delivered to Auckland?"}
      - {id: "019", text: "The library in Boston is replacing its clocks and needs 9."}
      - {id: "020", text: "Kindly dispatch 35 mirrors to our showroom in Milan."}
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: {name: read-order}
spec:
  model: demo
  system: |
    Read the order. Give the product, the quantity and the city as JSON.
    Order: We need 11 spoons in Madrid.
    {"product": "spoons", "quantity": 11, "city": "Madrid"}
  prompt: "Order: {{ text }}"
  output:
    schema:
      type: object
      required: [product, quantity, city]
      properties:
        product: {type: string}
        quantity: {type: integer}
        city: {type: string}
---
apiVersion: apwa.dev/v1alpha1
kind: AgentJob
metadata: {name: read-orders}
spec:
  steps:
    - {name: read, template: read-order, forEach: messages}
  outputs:
    - name: orders
      contract: {rowsMatch: messages}
  budget: {tokens: 100000}
