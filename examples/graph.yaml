# A slow chain to shorten. It needs the Model "small" and a table "questions" with the columns question and answer.
# Give it about 2,000 questions: with fewer, the test often cannot rule out the default loss of 0.02.
apiVersion: apwa.dev/v1alpha1
kind: WorkflowGraph
metadata: {name: word-problems}
spec:
  model: small
  agents:
    - {name: reader, system: List the quantities in the problem and what is asked. Do not solve it.}
    - {name: solver, system: Work the problem out step by step.}
    - {name: checker, system: Check the work so far and correct any slip.}
    - {name: writer, system: Give the final number and nothing else.}
  nodes:
    - {name: read, agent: reader}
    - {name: solve, agent: solver, after: [read]}
    - {name: check, agent: checker, after: [solve]}
  exit: {agent: writer}
  optimize:
    table: questions
    query: "{{ question }}"
    score: {match: number, expected: "{{ answer }}"}
    budget: {tokens: 20000000}
