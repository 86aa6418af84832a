import { z } from 'zod';
import {
  columnName,
  inputName,
  positiveInteger,
  requireDependentField,
  requireExactlyOne,
  withRules,
} from './fields.ts';

const columnNames = z.array(columnName).min(1).max(16);

export const DEFAULT_TOP_K = 5;

export const match = withRules(
  z.strictObject({
    left: inputName.describe('The DataTable or earlier step whose rows need candidates.'),
    right: inputName
      .optional()
      .describe('The DataTable or earlier step to search. Without it, left is searched and each pair appears once.'),
    columns: columnNames.describe('The columns to compare: text by character n-grams, and vectors by cosine.'),
    rightColumns: columnNames
      .optional()
      .describe('The names of those columns in right, in the same order, if they differ.'),
    topK: positiveInteger.max(100).optional().describe('The maximum number of candidates per left row. Default: 5.'),
    minScore: z.number().min(-1).max(1).optional().describe('Omit candidates with a lower score. Equal rows score 1.'),
  }),
  requireDependentField('rightColumns', 'right'),
  {
    cel: '!has(self.rightColumns) || size(self.rightColumns) == size(self.columns)',
    isSatisfied: ({ columns, rightColumns = columns }) => rightColumns.length === columns.length,
    message: 'rightColumns must have as many names as columns',
  },
);
export type Match = z.output<typeof match>;

export const cluster = withRules(
  z.strictObject({
    from: inputName.describe('The DataTable or earlier step whose rows get the column `cluster`.'),
    pairs: inputName
      .optional()
      .describe('A DataTable or earlier step with the columns left_KEY and right_KEY. Each row joins two clusters.'),
    key: columnName.optional().describe("The unique column of from. A cluster's id is its smallest key."),
    columns: columnNames.optional().describe('Vector columns to group by k-means, instead of by pairs.'),
    count: positiveInteger.max(1000).optional().describe('The maximum number of k-means clusters, numbered from 0.'),
  }),
  requireExactlyOne('pairs', 'columns'),
  requireDependentField('pairs', 'key'),
  requireDependentField('key', 'pairs'),
  requireDependentField('columns', 'count'),
  requireDependentField('count', 'columns'),
);
export type Cluster = z.output<typeof cluster>;
