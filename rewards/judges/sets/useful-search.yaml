# Per turn: did this search bring something that helps, and that was not known before?
version: 1
model: cross-encoder/ms-marco-MiniLM-L6-v2
combine: product
questions:
  - name: unknown
    ask: Does the query ask for something that is still unknown?
    show: [question, known, query]
  - name: helps
    ask: Does the passage help to answer the question?
    show: [question, passage]
    text: "{passage}"
    claim: "{question}"
