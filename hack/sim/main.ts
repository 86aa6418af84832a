import { parseArgs } from 'node:util';
import { startSim } from './server.ts';

const { values } = parseArgs({
  options: {
    host: { type: 'string' },
    port: { type: 'string', default: '0' },
    options: { type: 'string', default: '{}' },
  },
});
const sim = await startSim({ ...JSON.parse(values.options), host: values.host, port: Number(values.port) });
console.log(sim.url);
