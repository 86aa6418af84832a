# Gibbon's Decline and Fall (Project Gutenberg 731 to 736), summarized by passage, part, chapter, volume and book.
# Needs a Model named "small". Locally:
#   apwa run -f model.yaml -f gibbon.yaml --table gibbon-files='gibbon/*.txt' --out results
# In a cluster, the claim must opt in: kubectl label pvc books apwa.dev/allow-tables=true
apiVersion: apwa.dev/v1alpha1
kind: DataTable
metadata: { name: gibbon-files }
spec:
  source: { volume: { claimName: books, path: gibbon/*.txt } }
  # Two of the files have stray bytes that are not UTF-8.
  format: { type: text, invalidBytes: Replace }
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: { name: gibbon-passage }
spec:
  model: small
  prompt: |
    Summarize this passage of a history of Rome in one or two sentences:

    {{ text }}
  output: { schema: { type: object, required: [summary], properties: { summary: { type: string } } } }
---
apiVersion: apwa.dev/v1alpha1
kind: SubtaskTemplate
metadata: { name: gibbon-section }
spec:
  model: small
  prompt: |
    These summarize consecutive passages of a history of Rome. Combine them into one paragraph:
    {% for row in rows %}- {{ row.summary }}
    {% endfor %}
  output: { schema: { type: object, required: [summary], properties: { summary: { type: string } } } }
---
apiVersion: apwa.dev/v1alpha1
kind: AgentJob
metadata: { name: summarize-gibbon }
spec:
  steps:
    # Each part of a chapter repeats the chapter's heading, so a chunk is a part.
    - name: sections
      forEach: gibbon-files
      split:
        column: text
        headings: [{ name: chapter, pattern: '(?i)^\s*Chapter ([IVXL]+)\b|^End of the Project Gutenberg' }]
    - name: texts
      sql: SELECT file AS volume, chapter, chunk AS part, text FROM sections WHERE chapter NOT LIKE 'End of%'
    - { name: passages, forEach: texts, split: { column: text, maxTokens: 1000 } }
    - { name: notes, template: gibbon-passage, forEach: passages }
    - { name: parts, template: gibbon-section, forEach: notes, groupBy: [volume, chapter, part] }
    - { name: chapters, template: gibbon-section, forEach: parts, groupBy: [volume, chapter] }
    - { name: volumes, template: gibbon-section, forEach: chapters, groupBy: [volume] }
    - { name: book, template: gibbon-section, forEach: volumes, groupBy: [] }
  outputs:
    - { name: gibbon-notes, from: notes, contract: { rowsMatch: passages } }
    - { name: gibbon-parts, from: parts, contract: { rows: 296 } }
    - { name: gibbon-chapters, from: chapters, contract: { rows: 71, unique: [chapter] } }
    - { name: gibbon-volumes, from: volumes, contract: { rows: 6 } }
    - { name: gibbon-summary, from: book, contract: { rows: 1 } }
  budget: { tokens: 10000000 }
