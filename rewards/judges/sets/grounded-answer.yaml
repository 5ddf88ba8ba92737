# On the outcome: does what the tools returned bear the answer out?
version: 1
model: google/flan-t5-base
combine: product
questions:
  - name: responds
    ask: Is the answer one direct reply to the question?
    show: [question, answer]
  - name: supported
    ask: Do the results support the answer?
    show: [results, question, answer]
    text: "{results}"
    claim: "{question} {answer}"
