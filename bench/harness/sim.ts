import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';
import type { SimOptions, SimStats } from '../../hack/sim/options.ts';

export interface SimProcess extends Disposable {
  url: string;
  getStats(): Promise<SimStats>;
  /** Runs `work` and returns what the endpoint saw of it. Throws unless it asked for `prompts` prompts or was stopped. */
  observe<T extends object>(prompts: number, work: () => Promise<T>): Promise<T & SimStats>;
}

/** One endpoint for every contender, in a process of its own. */
export async function spawnSim(options: SimOptions, host = '127.0.0.1'): Promise<SimProcess> {
  const main = fileURLToPath(new URL('../../hack/sim/main.ts', import.meta.url));
  const child = spawn(process.execPath, [main, '--host', host, '--options', JSON.stringify(options)], {
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  const url = `${(await once(child.stdout, 'data'))[0]}`.trim();
  const getStats = async (): Promise<SimStats> => (await (await fetch(new URL('/stats', url))).json()) as SimStats;
  return {
    url,
    getStats,
    async observe(prompts, work) {
      await fetch(new URL('/reset', url), { method: 'POST' });
      const result = await work();
      const stats = await getStats();
      const stopped = 'stopped' in result && result.stopped;
      if (!stopped && stats.distinct !== prompts)
        throw new Error(`The endpoint saw ${stats.distinct} of ${prompts} prompts.`);
      return { ...result, ...stats };
    },
    [Symbol.dispose]: () => void child.kill(),
  };
}
