import { extractPrompt } from '../../hack/sim/answer.ts';
import { createBadRequest } from '../../hack/sim/errors.ts';
import { type Sim, startSim } from '../../hack/sim/server.ts';
import { formatPairKey, type Pair } from './data.ts';

/** Different products can have equal names, so each side of a prompt starts with its id, as in `L12: NAME`. */
const ID_PATTERNS = [/\bL(\d+): /, /\bR(\d+): /];

/** A simulated endpoint that accepts exactly `truePairs`. It outputs JSON if the request has a schema, otherwise text. */
export function startJudge(truePairs: Pair[]): Promise<Sim> {
  const trueKeys = new Set(truePairs.map(formatPairKey));
  return startSim({
    latency: 0,
    strict: true,
    respond(request) {
      const { lastUser } = extractPrompt(request);
      const pair = ID_PATTERNS.map((pattern) => Number(pattern.exec(lastUser)?.[1])) as Pair;
      if (pair.some(Number.isNaN)) throw createBadRequest('The prompt must have a left and a right id.', 'messages');
      const same = trueKeys.has(formatPairKey(pair));
      return request.response_format ? JSON.stringify({ same }) : `${same}`;
    },
  });
}
