import { z } from 'zod';
import { columnName, count, withRules } from './fields.ts';

const heading = z.strictObject({
  name: columnName.describe("The column that holds the pattern's first group, or else its whole match."),
  pattern: z.string().min(1).max(1024).describe('An RE2 regular expression that is matched against each line.'),
});
export type Heading = z.output<typeof heading>;

export const split = withRules(
  z.strictObject({
    column: columnName.describe("The text column. In the result it holds the chunk's text."),
    headings: z
      .array(heading)
      .min(1)
      .max(8)
      .optional()
      .describe('The lines that start a section, outermost first. A heading resets those listed after it.'),
    maxTokens: z
      .int()
      .min(4)
      .max(4_000_000)
      .optional()
      .describe(
        'The maximum size of a chunk, at 4 bytes per token. Longer sections are cut at paragraphs, then sentences.',
      ),
    overlapTokens: count
      .max(2_000_000)
      .optional()
      .describe("How much of the previous chunk's end is repeated when a section is cut. Default: 0."),
  }),
  {
    cel: 'has(self.headings) || has(self.maxTokens)',
    isSatisfied: ({ headings, maxTokens }) => headings !== undefined || maxTokens !== undefined,
    message: 'set headings, maxTokens or both',
  },
  {
    cel: '!has(self.overlapTokens) || self.overlapTokens * 2 <= (has(self.maxTokens) ? self.maxTokens : 0)',
    isSatisfied: ({ overlapTokens = 0, maxTokens = 0 }) => overlapTokens * 2 <= maxTokens,
    message: 'overlapTokens can be at most half of maxTokens',
  },
);
export type Split = z.output<typeof split>;

/** Ends every message about a prompt that is too long. */
export const SPLIT_ADVICE = 'Cut long text with a "split" step, or reduce a large group with "oversize: Tree".';
