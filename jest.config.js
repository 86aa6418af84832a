export default {
  roots: ['operator', 'e2e', 'hack'],
  testMatch: ['**/*.test.ts'],
  extensionsToTreatAsEsm: ['.ts'],
  transform: { '\\.ts$': './hack/jest-transform.mjs' },
  globalSetup: './hack/jest-setup.mjs',
  // Many tests wait on timers and servers, so even two cores run two at once.
  maxWorkers: '100%',
  testTimeout: 60_000,
};
