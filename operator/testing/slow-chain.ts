import { buildChainSpec } from '../../hack/sim/agents.ts';

/** A chain whose slow first agent adds nothing. */
export const WORLD = {
  seed: 1,
  base: 0.2,
  agents: [
    { name: 'planner', system: 'Plan.', ms: 6000 },
    { name: 'resolver', system: 'Solve.', ms: 1000 },
  ],
  effects: [{ of: ['resolver'], gain: 0.7 }],
};

export const createSlowChain = (optimize = {}) => ({
  ...buildChainSpec(WORLD),
  model: 'small',
  optimize: {
    table: 'questions',
    query: '{{ question }}',
    score: { match: 'number', expected: '{{ answer }}' },
    budget: { tokens: 5_000_000 },
    maxQualityDrop: 0.3,
    ...optimize,
  },
});

export const QUESTION = { model: 'math', messages: [{ role: 'user', content: 'What is twice 4?' }] };
